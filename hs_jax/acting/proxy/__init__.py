"""Four vendors' APIs, and MCP, over the one recording chat."""
