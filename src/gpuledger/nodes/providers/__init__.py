"""One module for each kind of provider. Those of the clouds need an extra, and are imported only when chosen."""
