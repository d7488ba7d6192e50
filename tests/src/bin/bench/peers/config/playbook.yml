- hosts: all
  gather_facts: false
  tasks:
    - ansible.builtin.copy:
        src: /run/host/files/payload
        dest: /run/host/from-ansible
        mode: "0644"
