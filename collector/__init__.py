"""The server that receives rows, the store that it writes, and the `collector` command."""
