"""An endpoint picker for a Gateway API inference gateway. Only `protocol` and `serving` need the extra `router`."""
