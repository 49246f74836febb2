name: sam
