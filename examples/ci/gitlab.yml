# Add to .gitlab-ci.yml, and set the CI/CD variable DEPLOYKIT to a git URL or a path that pip can install.
parity:
  image: python:3.14
  script:
    - pip install "$DEPLOYKIT" ultralytics
    - pip install --force-reinstall --no-deps opencv-python-headless # This image has no display libraries.
    - deploykit check best.pt best_deploy --code . --junit parity.xml --report parity.html
  artifacts:
    when: always
    paths: [parity.html]
    reports:
      junit: parity.xml
