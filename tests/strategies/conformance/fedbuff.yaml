strategy: {buffer: 2}
devices: {speed: {low: 10, high: 100}, dropout: 0.2}
