clients_per_round: all
data: {source: TINY_PATIENTS, label: died, time: day}
partition: {name: iid, clients: 5}
strategy: {by: arm}
