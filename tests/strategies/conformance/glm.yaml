clients_per_round: all
data: {source: breast-cancer, keep: [mean radius, mean texture]}
