"""Problems, models and hparams by name, and how those names become a Trainer."""
