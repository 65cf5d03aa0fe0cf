"""What all other folders share: the vocabulary, the config, episodes and files. It imports none of them."""
