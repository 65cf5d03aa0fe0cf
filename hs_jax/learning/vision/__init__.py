"""From an image to the embeddings that replace its placeholders."""
