"""Reading a shell command or script, and what each launcher would make of it. Nothing is executed."""
