client: ./quickstart/client_app.py:app
model: ./quickstart/task.py:Net
partition: {clients: 3}
rounds: 5
