name: calculator
app: server.app:app
