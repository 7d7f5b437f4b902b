"""`python -m e2e_keras`."""

from e2e_keras.cli import main

if __name__ == "__main__":
    main()
