def put(outbox, draft, jpeg=None):
    (alert,) = outbox.add([draft])
    if jpeg:
        outbox.attach(alert, jpeg)
    return alert
