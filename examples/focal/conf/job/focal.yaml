gamma: 2.0
