"""Other libraries' interfaces, on gemmsmith."""
