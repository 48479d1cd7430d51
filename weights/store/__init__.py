"""The version store. `versions.VersionStore` is the way in, and the other modules are its parts."""
