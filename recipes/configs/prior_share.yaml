digits: 3v6
sizes: [500, 12000]
shares: [0.0, 0.02, 0.1, 0.5, 0.9]
steps: 500
