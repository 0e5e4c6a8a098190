"""The built-in passes, in a folder for each family. A module lists its passes in `PASSES`."""
