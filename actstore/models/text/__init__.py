"""From texts to batches of tokens: rendering, chats, tokenising, windows and packing."""
