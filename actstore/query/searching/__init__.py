"""Finds the stored rows that score highest along a direction, and shows them in their texts."""
