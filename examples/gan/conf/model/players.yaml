_target_: gan.Players
