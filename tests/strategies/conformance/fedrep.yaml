strategy: {head_passes: 1}
