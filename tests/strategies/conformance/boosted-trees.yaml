clients_per_round: all
strategy: {depth: 3, min_leaf: 5}
