model: {name: mlp, norm: batch}
