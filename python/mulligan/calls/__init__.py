"""The table of vendor calls, and what is made from it: C for the shim and the proxy, and the decoder."""
