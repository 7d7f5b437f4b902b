"""Run e2e-keras from a checkout: `python cli.py train`."""

from e2e_keras.cli import main

if __name__ == "__main__":
    main()
