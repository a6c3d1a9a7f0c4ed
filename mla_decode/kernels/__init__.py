"""A folder for each way to run a problem. `interface` says what each must offer."""
