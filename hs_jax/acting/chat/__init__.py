"""Messages in, token ids to the engine, parsed replies out, all of it recorded."""
