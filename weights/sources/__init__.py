"""Other trainers' ways to deliver weights: mlxsmith's pointer and Atropos's collective."""
