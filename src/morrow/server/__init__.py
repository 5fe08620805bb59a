"""The HTTP API, the dashboard and MCP. They need the `server` extra."""
