"""The result of each looking command as typed data. The command line and the Python API both show these."""
