"""One package for each kind of processor, and what they share."""
