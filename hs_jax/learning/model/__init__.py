"""The decoder, its sharding, and Hugging Face weights in and out."""
