global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: sparsesync
    # For any but loopback addresses, which need SPARSESYNC_TOKEN:
    # authorization: {credentials_file: /etc/sparsesync/token}
    static_configs:
      # Each --metrics address, and each relay.
      - targets: ["127.0.0.1:9330", "127.0.0.1:7330"]
