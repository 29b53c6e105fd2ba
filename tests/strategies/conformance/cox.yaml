clients_per_round: all
data: {source: TINY_PATIENTS, label: died, time: day, keep: [age, arm, dose]}
partition: {name: iid, clients: 5}
