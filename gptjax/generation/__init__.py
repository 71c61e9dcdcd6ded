"""Generation: `sampling` picks a token, `steps` run the model, `decoder` drives them,
`guesser` speculates, and `continuation` makes text."""
