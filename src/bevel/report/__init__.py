"""Results for people and for scripts: `records` has them as JSON, and `tables` draws those."""
