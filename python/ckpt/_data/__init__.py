"""Makes the input of a resumed run repeatable: the position in the data, and the random generators."""
