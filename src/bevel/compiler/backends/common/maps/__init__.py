"""The generator that can build any nest: maps, reductions and statistics of rows."""
