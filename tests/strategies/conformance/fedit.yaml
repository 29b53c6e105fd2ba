partition: {name: iid, clients: 5}
strategy: {x: [alcohol], y: [hue]}
