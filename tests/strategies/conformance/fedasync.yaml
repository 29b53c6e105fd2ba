devices: {speed: {low: 10, high: 100}}
