"""The verifier: it runs the target and checks what edges propose."""
