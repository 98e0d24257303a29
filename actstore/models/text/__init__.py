"""Turns a corpus into batches of tokens: renders texts and chats, tokenises them, cuts windows and packs them."""
