"""The routes of Atropos's and mlxsmith's own inference servers."""
