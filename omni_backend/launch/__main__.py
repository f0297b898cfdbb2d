from omni_backend.launch.cli import main

main()
