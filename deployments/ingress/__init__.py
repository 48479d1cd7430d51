"""HTTP. One module per protocol, each a translation to and from rollgraph's types."""
