"""The TFLite front end: `reader` opens a model, `importer` walks it, `operators` define nodes."""
