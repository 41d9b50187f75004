"""The parts that both devices' schedules are made of."""
