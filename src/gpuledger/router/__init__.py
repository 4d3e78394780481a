"""An endpoint picker for a Gateway API inference gateway. A plan from files needs none of the extra `router`."""
