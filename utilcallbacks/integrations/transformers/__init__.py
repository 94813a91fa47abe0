"""Follows the loop of Hugging Face's Trainer."""
