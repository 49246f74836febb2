name: modular
