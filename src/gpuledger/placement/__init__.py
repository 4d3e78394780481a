"""Can these pods go on these nodes, on which devices, and if not, why. The only place where fit is decided."""
